"""The key and certificate with which a stack's agents recognise one another.

Both follow from the stack's SSH key, so a `Claim` of any format has them and nothing more is stored. The derivation is
one-way: a worker learns nothing of the SSH key.
"""

from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


def relay_key(ssh_private_key: str) -> str:
    """Return both as PEM. The same SSH key always gives the same text."""
    ssh_key = serialization.load_ssh_private_key(ssh_private_key.encode(), None)
    assert isinstance(ssh_key, Ed25519PrivateKey)
    seed = HKDF(hashes.SHA256(), 32, None, b"tpustack relay").derive(ssh_key.private_bytes_raw())
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tpustack relay")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, None)
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (certificate.public_bytes(pem) + private).decode()

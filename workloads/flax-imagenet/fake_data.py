"""Trains Flax's ImageNet example on random JPEGs.

Upstream's own fake-data benchmark needs metadata from another repository, and takes one step.
"""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import tensorflow as tf
import tensorflow_datasets as tfds
import train
from absl import app, flags
from configs import default

WORKDIR = flags.DEFINE_string("workdir", None, "Folder that all workers share.", required=True)
MODEL = flags.DEFINE_string("model", "ResNet50", "A name in the example's models.py.")
STEPS = flags.DEFINE_integer("steps", 200, "Training steps.")
DEVICE_BATCH = flags.DEFINE_integer("device_batch", 128, "Images per device and step.")


class FakeImageNet:
    """As much of a TFDS builder as the example uses."""

    info = SimpleNamespace(
        splits={"train": SimpleNamespace(num_examples=1_281_167), "validation": SimpleNamespace(num_examples=50_000)}
    )

    def as_dataset(self, **_options) -> tf.data.Dataset:
        pixels = tf.cast(tf.random.uniform((64, 256, 256, 3), maxval=256), tf.uint8)
        images = [tf.io.encode_jpeg(image) for image in pixels]
        return tf.data.Dataset.from_tensor_slices({"image": tf.stack(images), "label": tf.range(len(images))})


def main(_argv: list[str]) -> None:
    if int(os.environ["TPUSTACK_WORKERS"]) > 1:
        jax.distributed.initialize()  # Orbax needs it to save from several hosts.

    config = default.get_config()
    config.model = MODEL.value
    config.batch_size = DEVICE_BATCH.value * jax.device_count()
    config.num_train_steps = STEPS.value
    config.log_every_steps = min(20, STEPS.value)
    config.half_precision = jax.default_backend() == "tpu"
    config.profile = False
    with mock.patch.object(tfds, "builder", return_value=FakeImageNet()):
        train.train_and_evaluate(config, WORKDIR.value)


if __name__ == "__main__":
    app.run(main)

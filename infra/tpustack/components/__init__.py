"""The ComponentResources. Their types and names are in URNs, so renaming one needs an alias."""

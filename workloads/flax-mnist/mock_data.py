"""Runs the example's main.py on random images, so that a rehearsal downloads no data."""

import runpy

import tensorflow_datasets as tfds

if __name__ == "__main__":
    with tfds.testing.mock_data(num_examples=32):
        runpy.run_path("main.py", run_name="__main__")

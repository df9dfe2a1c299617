"""Whatever the workers print and however it is cut up, the merged stream holds each worker's lines, once, in order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpustack.hooks.lines import LineMerger

OUTPUTS = st.lists(
    st.lists(st.sampled_from([b"", b"a", b"b", b"step 1", "é".encode()]), max_size=12), min_size=1, max_size=4
)


class Screen:
    def __init__(self, workers, window=3600):
        self.rows = []
        self.merger = LineMerger(list(range(workers)), self._show, window)

    def _show(self, workers, lines):
        self.rows += [(workers, line) for line in lines]

    def of(self, worker):
        return [line for workers, line in self.rows if worker in workers]


def deliver(merger, outputs, draw, repeats):
    """In random pieces and turns. With `repeats` a piece may start early, as after a reconnection."""
    streams = [b"".join(line + b"\n" for line in lines) for lines in outputs]
    done = dict.fromkeys(range(len(outputs)), 0)
    while done:
        worker = draw(st.sampled_from(sorted(done)))
        start = draw(st.integers(0, done[worker])) if repeats else done[worker]
        end = done[worker] + draw(st.integers(1, 9))
        merger.feed(worker, streams[worker][start:end], start if repeats else None)
        done[worker] = end
        if end >= len(streams[worker]):
            merger.end(worker)
            del done[worker]
        if draw(st.booleans()):
            merger.tick()
    merger.close()


@given(OUTPUTS, st.sampled_from([0, 3600]), st.booleans(), st.data())
def test_no_line_is_lost_doubled_or_moved(outputs, window, repeats, data):
    screen = Screen(len(outputs), window)
    deliver(screen.merger, outputs, data.draw, repeats)
    assert [screen.of(worker) for worker in range(len(outputs))] == outputs


@given(OUTPUTS, st.data())
def test_identical_output_is_shown_once(outputs, data):
    screen = Screen(3)
    deliver(screen.merger, outputs[:1] * 3, data.draw, repeats=False)
    assert screen.rows == [([0, 1, 2], line) for line in outputs[0]]


def test_one_workers_extra_line_does_not_split_the_rest():
    screen = Screen(2)
    screen.merger.feed(0, b"start\nend\n")
    screen.merger.feed(1, b"start\nloss\nend\n")
    screen.merger.close()
    assert screen.rows == [([0, 1], b"start"), ([1], b"loss"), ([0, 1], b"end")]


@pytest.mark.parametrize(("window", "rows"), [(3600, []), (0, [([0], b"alone")])])
def test_a_line_waits_for_the_others_only_within_the_window(window, rows):
    screen = Screen(2, window)
    screen.merger.feed(0, b"alone\n")
    screen.merger.tick()
    assert screen.rows == rows


def test_a_flood_is_not_held_for_a_silent_worker():
    screen = Screen(2)
    screen.merger.feed(0, b"x\n" * 20_000)
    screen.merger.feed(0, b"y" * (2 << 20))
    assert screen.of(0) == [b"x"] * 20_000 + [b"y" * (2 << 20)]


@pytest.mark.parametrize(
    ("pieces", "lines"),
    [
        ([b"no newline"], [b"no newline"]),
        ([b"one\r", b"\ntwo\r\n"], [b"one", b"two"]),
        ([b"10%\r20%\r30%", b"\r100%\n"], [b"20%", b"100%"]),
        ([b"10%\r"], [b"10%"]),
        ([b"\x1b[?25l\x1b[32m50%\x1b[0m\x1b[", b"A\x1b[2K\n"], [b"\x1b[32m50%\x1b[0m"]),
    ],
)
def test_unfinished_lines_and_progress_bars(pieces, lines):
    screen = Screen(1)
    for piece in pieces:
        screen.merger.feed(0, piece)
    screen.merger.close()
    assert screen.of(0) == lines


def test_a_gap_in_a_capped_log_is_named():
    screen = Screen(1)
    screen.merger.feed(0, b"old", 0)
    screen.merger.feed(0, b"new\n", 103)
    assert screen.of(0) == [b"old", b"(100 bytes of output are left out)", b"new"]

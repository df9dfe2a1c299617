"""Whatever the workers print and however it is cut up, the merged stream holds each worker's lines, once, in order."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.waiting import until
from tpustack.hooks.lines import LineMerger

OUTPUTS = st.lists(
    st.lists(st.sampled_from([b"", b"a", b"b", b"step 1", "é".encode()]), max_size=12), min_size=1, max_size=4
)


class Screen:
    def __init__(self, workers, window=3600, redraw_interval=3600):
        self.rows = []
        self.merger = LineMerger(list(range(workers)), self._show, window, redraw_interval)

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
        ([b"\rtop", *[b"\n\n\rthird\x1b[A\x1b[A"] * 50, b"\rdone\n"], [b"top", b"third", b"done"]),
        ([b"1\r", b"2\r", b"3\r", b"final\r", b"\n"], [b"2", b"final"]),
        (
            [b"\repoch 1", *(b"\n\rstep %d\x1b[A" % step for step in range(50)), b"\repoch 2\n"],
            [b"epoch 1", b"step 0", b"epoch 2"],
        ),
        ([b"\x1b[?25l\x1b[32m50%\x1b[0m\x1b[", b"A\x1b[2K\n"], [b"\x1b[32m50%\x1b[0m"]),
    ],
)
def test_unfinished_lines_and_progress_bars(pieces, lines):
    screen = Screen(1)
    for piece in pieces:
        screen.merger.feed(0, piece)
    screen.merger.close()
    assert screen.of(0) == lines


def test_a_progress_bar_is_shown_now_and_then_and_at_its_end():
    screen = Screen(1)
    for percent in range(100):
        screen.merger.feed(0, b"\r%d%%" % percent)
        screen.merger.tick()
        if percent == 50:
            screen.merger.feed(0, b"\r    \rsaved\n")  # as tqdm.write does
    screen.merger.feed(0, b"\r100%\n")
    screen.merger.close()
    assert screen.of(0) == [b"0%", b"saved", b"100%"]


@pytest.mark.parametrize(("drawn", "lines"), [(b"\r1%\r2%", [b"1%", b"2%"]), (b"\r0%", [b"0%"])])
def test_a_progress_bar_that_has_stopped_is_shown_as_it_stands(drawn, lines):
    screen = Screen(1, redraw_interval=0.1)
    screen.merger.feed(0, drawn)
    until(lambda: screen.merger.tick() or screen.of(0) == lines)
    screen.merger.close()
    assert screen.of(0) == lines


def test_a_traceback_merges_although_each_worker_has_another_home():
    screen = Screen(2)
    for worker in (0, 1):
        screen.merger.feed(worker, b'  File "/w/%d/.tpustack/code/a.py"\nwrote /w/%d/a\n' % (worker, worker))
    screen.merger.close()
    assert [workers for workers, _ in screen.rows] == [[0, 1], [0], [1]]


def test_a_gap_in_a_capped_log_is_named():
    screen = Screen(1)
    screen.merger.feed(0, b"old", 0)
    screen.merger.feed(0, b"new\n", 103)
    assert screen.of(0) == [b"old", b"(100 bytes of output are left out)", b"new"]


@pytest.mark.parametrize(
    "sequence",
    [
        b"\x1b]52;c;aGk=\x07",
        b"\x1b]0;title\x1b\\",
        b"\x1bc",
        b"\x1bP$qm\x1b\\",
        b"\x1b[6n",
        b"\x1b[?1049h",
        b"\x1b[>4;2m",
        b"\x1b(0",
        b"\x0e\x07\x08\x05",
        b"\x9b",
        "\x9d".encode(),
    ],
)
def test_only_colour_reaches_the_terminal(sequence):
    screen = Screen(1)
    for byte in "\x1b[1;38:5:9m日本\t".encode() + sequence + b"\x1b[0m\n":
        screen.merger.feed(0, bytes([byte]))
    assert screen.of(0) == ["\x1b[1;38:5:9m日本\t\x1b[0m".encode()]


@given(st.lists(st.sampled_from([b"\x1b", b"[", b"]", b"c", b"m", b"1", b"\x07", b"\xc2", b"\x9b", b"\r", b"\n"])))
def test_removing_one_sequence_never_makes_another(pieces):
    screen = Screen(1)
    screen.merger.feed(0, b"".join(pieces))
    screen.merger.close()
    assert not re.search(rb"\x1b(?!\[1*m)|[\x07\x9b\r]", b"\n".join(screen.of(0)))


@pytest.mark.parametrize(
    "form",
    [
        "I0612 12:34:5{0}.78901{0} 14023{0} train.py:12] ",
        "W0000 00:00:171819569{0}.123456    {0}91 pjrt.cc:7] ",
        "2025-06-12 12:34:5{0}.78{0}: I tensorflow/core.cc:1] ",
        "WARNING:2025-06-12 12:34:5{0},78{0}:jax._src.xla_bridge:9: ",
        "[2025-06-12 12:34:5{0},78{0}] ",
        "\x1b[32m2025-06-12 12:34:5{0}.78{0}\x1b[0m | INFO | ",
    ],
)
def test_lines_that_differ_only_in_time_and_thread_merge(form):
    screen = Screen(2)
    for worker in (0, 1):
        prefix = form.format(worker)
        screen.merger.feed(worker, f"{prefix}compiled\n{prefix}loss {worker}\n".encode())
    screen.merger.close()
    expected = [([0, 1], 0, "compiled"), ([0], 0, "loss 0"), ([1], 1, "loss 1")]
    assert screen.rows == [(workers, (form.format(first) + text).encode()) for workers, first, text in expected]


def test_lines_of_different_levels_stay_apart():
    screen = Screen(2)
    screen.merger.feed(0, b"I0612 12:34:56.789012 1 a.py:1] disk\n")
    screen.merger.feed(1, b"E0612 12:34:56.789012 1 a.py:1] disk\n")
    screen.merger.close()
    assert [workers for workers, _ in screen.rows] == [[0], [1]]

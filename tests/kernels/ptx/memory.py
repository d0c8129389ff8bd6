"""Shared and global memory, in 32-bit words, with the checks for races and the counts of traffic.

An access has one address for each thread, and moves `width` consecutive words for each.
"""

import dataclasses

import numpy as np

from tests.kernels.ptx.program import Fault, Race

WARP = 32
BANKS = 32
SECTOR = 8  # words

_UNSET, _SETTLED, _READ, _WRITTEN, _IN_FLIGHT = range(5)  # what has happened to a word of shared memory
_NOBODY, _SEVERAL = -1, -2  # in place of the thread that wrote a word of an output
_BUFFER_SPACING = 2**40  # bytes


@dataclasses.dataclass
class Counts:
    barriers: int = 0  # passed by a whole block
    bank_conflicts: int = 0  # the extra passes that shared memory needs
    stored_sectors: int = 0  # of global memory, added up over each warp's stores
    stored_words: int = 0  # in those sectors


class SharedMemory:
    """One block's shared memory. Between two barriers, a word may be read often or written once, but not both.

    That is stricter than a card, which lets a thread read what it wrote. In return it holds in whatever order
    the threads run, so one order is enough to check.
    """

    def __init__(self, size, counts):
        self._words = np.zeros(size // 4, np.uint32)
        self._states = np.full(size // 4, _UNSET, np.int8)
        self._counts = counts

    def load(self, addresses, width):
        index = self._locate(addresses, width)
        if (self._states[index] == _UNSET).any():
            raise Fault("a read of shared memory that was never written")
        self._states[index] = _READ
        return self._words[index]

    def store(self, addresses, words):
        self.finish_copy(self.start_copy(addresses, words.shape[1]), words)

    def start_copy(self, addresses, width):
        """Claims the words, which a copy may overwrite at any moment from now on, and gives their index."""
        index = self._locate(addresses, width)
        if (self._states[index] == _READ).any():
            raise Race("a write with no barrier since the last read")
        if np.unique(index).size < index.size:
            raise Race("two threads write one word of shared memory")
        self._states[index] = _IN_FLIGHT
        return index

    def finish_copy(self, index, words):
        self._words[index] = words
        self._states[index] = _WRITTEN

    def pass_barrier(self):
        self._states[(self._states == _READ) | (self._states == _WRITTEN)] = _SETTLED
        self._counts.barriers += 1

    def _locate(self, addresses, width):
        index = _word_index(addresses, width, len(self._words))
        states = self._states[index]
        if (states == _IN_FLIGHT).any():
            raise Race("an access with no wait since a copy began")
        if (states == _WRITTEN).any():
            raise Race("an access with no barrier since the last write")
        self._counts.bank_conflicts += _bank_conflicts(index)
        return index


class GlobalMemory:
    """The inputs, which may only be read, and the outputs, which may only be written."""

    def __init__(self, inputs, output_shapes, counts):
        self._outputs = [np.zeros(x.shape, x.dtype) for x in output_shapes]
        self._buffers = [
            np.ascontiguousarray(x).reshape(-1).view(np.uint32) for x in [*inputs, *self._outputs]
        ]
        self._writers = {
            number: np.full(len(self._buffers[number]), _NOBODY)
            for number in range(len(inputs), len(self._buffers))
        }
        self._counts = counts

    @staticmethod
    def address_of(number):
        return (number + 1) * _BUFFER_SPACING

    def load(self, addresses, width):
        number, index = self._locate(addresses, width)
        if number in self._writers:
            raise Fault("a read of an output")
        return self._buffers[number][index]

    def store(self, addresses, words, thread_ids):
        """A word may change only while one thread alone has written it. Barriers earn no exception."""
        number, index = self._locate(addresses, words.shape[1])
        if number not in self._writers:
            raise Fault("a write to an input")
        buffer, writers, thread_ids = self._buffers[number], self._writers[number], thread_ids[:, None]

        is_shared = (writers[index] != _NOBODY) & (writers[index] != thread_ids)
        before = buffer[index]
        buffer[index] = words
        if (is_shared & (before != words)).any() or (buffer[index] != words).any():
            raise Race("two threads write different values to one word of an output")
        writers[index] = thread_ids
        writers[index[is_shared | (writers[index] != thread_ids)]] = _SEVERAL

        by_warp = index.reshape(-1, WARP * words.shape[1])
        self._counts.stored_words += int(_first_of_each(np.sort(by_warp)).sum())
        self._counts.stored_sectors += int(_first_of_each(np.sort(by_warp // SECTOR)).sum())

    def outputs(self):
        if any((writers == _NOBODY).any() for writers in self._writers.values()):
            raise Fault("part of an output was never written")
        return self._outputs

    def _locate(self, addresses, width):
        number = int(addresses[0]) // _BUFFER_SPACING - 1
        if number not in range(len(self._buffers)):
            raise Fault("an address is out of bounds")
        return number, _word_index(addresses - self.address_of(number), width, len(self._buffers[number]))


def _word_index(addresses, width, size):
    """The words that each thread touches, as [thread, width]."""
    if (addresses % (4 * width)).any():
        raise Fault("an address is misaligned")
    index = addresses[:, None] // 4 + np.arange(width)
    if index.min() < 0 or index.max() >= size:
        raise Fault("an address is out of bounds")
    return index


def _bank_conflicts(index):
    """Shared memory takes requests for 32 words at a time, and each bank gives one distinct word in a pass."""
    requests = np.sort(index.reshape(-1, BANKS))
    request_and_bank = BANKS * np.arange(len(requests))[:, None] + requests % BANKS
    words = np.bincount(request_and_bank[_first_of_each(requests)], minlength=requests.size)
    return int((words.reshape(-1, BANKS).max(axis=1) - 1).sum())


def _first_of_each(sorted_rows):
    return np.diff(sorted_rows, prepend=-1) != 0

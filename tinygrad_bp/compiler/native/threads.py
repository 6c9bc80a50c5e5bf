"""Sharing a loop's larger kernels between threads.

Each part of a kernel is posted to a mailbox. The main thread does its own part and then any that
no helper has claimed, so a busy machine, or no helper at all, changes the time and nothing else.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from ...core.arrays import Array

MOST_THREADS = 4
WORK_TO_START_THREADS = 5 * 10**7
# In words: the state, the kernel's result, the order to quit, then the kernel's pointers.
MAILBOX_WORDS, _QUIT, FIRST_POINTER = 128, 2, 3

# The state is 0 when idle, 1 when claimed, and otherwise the address of a kernel.
_PROTOCOL = """
define internal void @post(ptr %box, ptr %kernel) #0 {
  store atomic ptr %kernel, ptr %box release, align 8
  ret void
}
define internal i64 @serve(ptr %box) #0 {
entry:
  %state = load atomic i64, ptr %box acquire, align 8
  %posted = icmp ugt i64 %state, 1
  br i1 %posted, label %claim, label %leave
claim:
  %swap = cmpxchg ptr %box, i64 %state, i64 1 acquire acquire
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %work, label %leave
work:
  %kernel = inttoptr i64 %state to ptr
  %good = call i1 %kernel(ptr %box)
  %result = getelementptr i64, ptr %box, i64 1
  store i1 %good, ptr %result
  store atomic i64 0, ptr %box release, align 8
  br label %leave
leave:
  ret i64 %state
}
define internal i1 @attend(ptr %box, i1 %helping) #0 {
entry:
  %result = getelementptr i64, ptr %box, i64 1
  %order = getelementptr i64, ptr %box, i64 2
  br label %look
look:
  %looks = phi i16 [0, %entry], [%more, %wait], [0, %rest]
  %state = call i64 @serve(ptr %box)
  %quit = load atomic i64, ptr %order monotonic, align 8
  %dismissed = icmp ne i64 %quit, 0
  %idle = icmp eq i64 %state, 0
  %done = select i1 %helping, i1 %dismissed, i1 %idle
  br i1 %done, label %leave, label %wait
wait:
  %more = add i16 %looks, 1
  %tired = icmp eq i16 %more, 0
  br i1 %tired, label %rest, label %look
rest:
  call i32 inttoptr (i64 YIELD to ptr)()
  br label %look
leave:
  %good = load i1, ptr %result
  ret i1 %good
}
define void @help(ptr %box) #0 {
  call i1 @attend(ptr %box, i1 true)
  ret void
}
"""


def protocol() -> str:
    address = ctypes.cast(ctypes.pythonapi.sched_yield, ctypes.c_void_p).value
    return _PROTOCOL.replace("YIELD", str(address))


def available() -> int:
    """As many threads as BLAS would use."""
    if not hasattr(os, "sched_yield"):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [os.environ.get(f"{name}_NUM_THREADS", "") for name in ("OMP", "OPENBLAS")]
    return max(min([cores or 1, *(int(x) for x in limits if x.isdecimal())]), 1)


@contextmanager
def helping(address: int, mailboxes: Array) -> Iterator[None]:
    """Keep a thread at each mailbox for the length of the block."""
    serve = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
    helpers = [Thread(target=lambda box: serve(box.ctypes.data), args=[box]) for box in mailboxes]
    mailboxes[:, _QUIT] = 0
    try:
        for helper in helpers:
            helper.start()
        yield
    finally:
        mailboxes[:, _QUIT] = 1
        for helper in filter(Thread.is_alive, helpers):
            helper.join()

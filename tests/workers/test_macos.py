"""What macOS does differently, imitated on any system."""

import errno
import itertools
import os
import socket
import sys

import pytest
from packaging.tags import mac_platforms

from keras_stream.media.image.kernel import build_hook
from keras_stream.workers.channel import Channel
from keras_stream.workers.memory import Segment


@pytest.mark.parametrize(
    ("system", "machine", "running", "expected"),
    [
        ("macosx-14.5-arm64", "arm64", (14, 5), "macosx_14_0_arm64"),
        ("macosx-26-arm64", "arm64", (26, 1), "macosx_26_0_arm64"),
        ("macosx-10.9-universal2", "arm64", (11, 2), "macosx_11_0_arm64"),
        ("macosx-10.13-universal2", "x86_64", (15, 0), "macosx_10_13_x86_64"),
        ("macosx-10.15.7-x86_64", "x86_64", (10, 15), "macosx_10_15_x86_64"),
    ],
)
def test_pip_accepts_the_tag_of_a_wheel(monkeypatch, system, machine, running, expected):
    monkeypatch.delenv("MACOSX_DEPLOYMENT_TARGET", raising=False)
    tag, variables = build_hook.target(system, machine)
    assert tag == expected and tag in set(mac_platforms(running, machine))
    assert variables["MACOSX_DEPLOYMENT_TARGET"].split(".") == tag.split("_")[1:3]


def test_the_tag_follows_a_chosen_release_only_on_macos(monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "12.3")
    assert build_hook.target("macosx-14.5-arm64", "arm64")[0] == "macosx_12_0_arm64"
    assert build_hook.target("linux-x86_64", "x86_64") == ("linux_x86_64", {})


@pytest.mark.skipif(sys.platform == "win32", reason="it passes no descriptors")
@pytest.mark.parametrize("code", [errno.EMSGSIZE, errno.ENOBUFS])
@pytest.mark.parametrize("blocks", [True, False], ids=["worker", "parent"])
def test_a_socket_without_room_loses_nothing(monkeypatch, code, blocks):
    calls, send = itertools.count(1), socket.send_fds

    def now_and_then(*arguments):
        if next(calls) % 3:
            raise OSError(code, os.strerror(code))
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", now_and_then)
    sender, receiver = map(Channel, socket.socketpair())
    sender.socket.setblocking(blocks)
    for number in range(3):
        segment = Segment.shared(4096)
        segment.as_array()[0] = number
        sender.send(number, [segment])
    assert bool(sender.outbox) != blocks
    while sender.outbox:
        sender.flush()
    received = []
    while len(received) < 3:
        received += [(number, part.as_array()[0]) for number, (part,) in receiver.receive()]
    assert received == [(0, 0), (1, 1), (2, 2)]
    sender.close()
    receiver.close()

"""Mailboxes for tests, in this process or in one that the test steers. Also that process's main."""

import dataclasses
import os
import pickle
import queue
import signal
import subprocess
import sys

from ccl.abort import AbortFlag
from ccl.bootstrap.control import Mailbox

SECRET = b"a secret for tests"
DEADLINE_S = 30


class Rank:
    """A mailbox and its handler, which records events."""

    def __init__(self, rank, ip="127.0.0.1", secret=SECRET):
        self.rank = rank
        self.box = Mailbox(secret, rank, ip)
        self.contact = self.box.contact
        self.events = queue.SimpleQueue()

    def start(self, contacts):
        """In place of the table: here the kernel's word is good."""
        own = self.contact.network
        located = [
            dataclasses.replace(each, is_local=each.is_local and each.network == own)
            for each in contacts
        ]
        self.box.start(located, self)

    def send(self, rank, message, fds=()):
        self.box.send(rank, message, fds)

    def watch(self, rank):
        self.box.watch(rank)

    def dial(self, rank, local=True, abort=None):
        return self.box.dial(rank, {"from": self.rank}, local=local, abort=abort or AbortFlag())

    def close(self, linger_s=DEADLINE_S):
        self.box.close({"bye": self.rank}, linger_s)

    def next(self, timeout_s=DEADLINE_S):
        """The next event, or None if there is none in time."""
        try:
            return self.events.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def take(self, count):
        return [self.events.get(timeout=DEADLINE_S) for _ in range(count)]

    def on_message(self, rank, message, fds):
        self.events.put(("message", rank, message, fds))

    def on_farewell(self, rank, message):
        self.events.put(("farewell", rank, message))

    def on_lost(self, rank, reason):
        self.events.put(("lost", rank, reason))

    def on_trouble(self, rank, error):
        self.events.put(("trouble", rank, error))

    def on_connection(self, rank, hello, sock):
        self.events.put(("connection", rank, hello, sock))

    def status(self):
        return {"rank": self.rank}


class RemoteRank:
    """A `Rank` in a process of its own, optionally on a host of `support.namespaces`.

    It has the methods of `Rank`. `run` executes code there, in which `me` is the rank, and
    returns what that code assigns to `result`.
    """

    def __init__(self, rank, host=None, ip=None, prelude=""):
        command = [sys.executable, "-P", __file__]
        self.process = subprocess.Popen(
            host.command(*command) if host else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = self.process.pid
        ip = ip or (host.ip if host else "127.0.0.1")
        self.begin(f"{prelude}\nme = Rank({rank}, {ip!r}); result = me.contact")
        self._contact = None

    @property
    def contact(self):
        self._contact = self._contact or self.finish()
        return self._contact

    def begin(self, code, **names):
        pickle.dump((code, names), self.process.stdin)
        self.process.stdin.flush()

    def finish(self):
        error, result = pickle.load(self.process.stdout)
        if error:
            raise error
        return result

    def run(self, code, **names):
        self.begin(code, **names)
        return self.finish()

    def __getattr__(self, method):
        return lambda *args: self.run(f"result = me.{method}(*args)", args=args)

    def renew(self):
        """Replace the closed rank by a new one."""
        self._contact = self.run("me = Rank(me.rank, me.contact.ip); result = me.contact")

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def dispose(self):
        """Also ends the children that wait for the end of its standard input."""
        with self.process:
            self.process.kill()


def start_all(*ranks):
    contacts = [rank.contact for rank in ranks]
    for rank in ranks:
        rank.start(contacts)
    return ranks


def greet(sender, sender_rank, receiver, receiver_rank):
    """Returns once the two are connected, and the receiver has heard from the sender."""
    sender.send(receiver_rank, {"hello": 1})
    assert receiver.next() == ("message", sender_rank, {"hello": 1}, [])


def count_descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def _serve():
    scope = dict(globals())
    while sys.stdin.buffer.peek():
        code, names = pickle.load(sys.stdin.buffer)
        scope.update(names, result=None)
        try:
            exec(code, scope)
            reply = None, scope["result"]
        except Exception as error:
            reply = error, None
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()

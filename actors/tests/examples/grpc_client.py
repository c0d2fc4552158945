"""Checks the `grpc` example with grpcio, then stops it: `grpc_client.py ADDRESS PID`."""

import importlib
import os
import queue
import signal
import sys
import tempfile

import grpc
from grpc_tools import protoc

with tempfile.TemporaryDirectory() as stubs:
    outputs = [f"--python_out={stubs}", f"--grpc_python_out={stubs}"]
    assert protoc.main(["protoc", "-I../examples/grpc", *outputs, "counters.proto"]) == 0
    sys.path.append(stubs)
    messages = importlib.import_module("counters_pb2")
    services = importlib.import_module("counters_pb2_grpc")


def fails(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()


channel = grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)])
counters = services.CountersStub(channel)
Change, Name = messages.Change, messages.Name

watch = counters.Watch(Name(name="a"), timeout=60)
assert next(watch).value == 0
calls = [counters.Add.future(Change(name="a", amount=1), timeout=60) for _ in range(500)]
assert sorted(call.result().value for call in calls) == list(range(1, 501))
assert [next(watch).value for _ in range(500)] == list(range(1, 501))

many = counters.AddEach((Change(name="b", amount=2) for _ in range(2000)), timeout=60)
assert [total.value for total in many] == list(range(2, 4001, 2))

assert fails(lambda: counters.Add(Change(name=""))) == grpc.StatusCode.INVALID_ARGUMENT
assert fails(lambda: counters.Add(Change(name="a", amount=2**63 - 1))) == grpc.StatusCode.OUT_OF_RANGE

# A call that is open at the signal can still send, and is answered.
changes = queue.Queue()
totals = counters.AddEach(iter(changes.get, None), timeout=60)
changes.put(Change(name="c", amount=1))
assert next(totals).value == 1
os.kill(int(sys.argv[2]), signal.SIGTERM)
assert fails(lambda: next(watch)) == grpc.StatusCode.UNAVAILABLE
changes.put(Change(name="c", amount=1))
changes.put(None)
assert [total.value for total in totals] == [2]

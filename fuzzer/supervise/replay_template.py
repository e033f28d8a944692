"""What the fork server imports for running stored cases."""

from fuzzer.supervise.template import prepare

prepare("fuzzer.supervise.serve")

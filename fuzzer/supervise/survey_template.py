"""What the fork server imports for a driver whose workers have servers of their own."""

from fuzzer.supervise.template import prepare

prepare("fuzzer.supervise.serve")

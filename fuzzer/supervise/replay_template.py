"""What the fork server imports for running stored cases."""

from fuzzer.supervise.template import FOR_GRADIENTS, prepare

prepare(FOR_GRADIENTS, "fuzzer.supervise.serve")

"""What the fork server imports for a campaign."""

from fuzzer.supervise.template import FOR_GRADIENTS, prepare

prepare(FOR_GRADIENTS, "fuzzer.supervise.serve", "fuzzer.supervise.searching")

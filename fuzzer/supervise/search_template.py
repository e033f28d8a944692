"""What the fork server imports for a campaign."""

from fuzzer.supervise.template import prepare

prepare("fuzzer.supervise.serve", "fuzzer.supervise.searching")

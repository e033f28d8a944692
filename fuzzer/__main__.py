from fuzzer.cli.entry import main

main()

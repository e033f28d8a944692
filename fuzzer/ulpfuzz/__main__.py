from fuzzer.cli.app import main

main()

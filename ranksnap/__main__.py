from ranksnap.cli.main import main

main()

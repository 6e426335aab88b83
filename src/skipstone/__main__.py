from skipstone.cli.main import main

main()

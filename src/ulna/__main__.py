from ulna.cli import main

main()

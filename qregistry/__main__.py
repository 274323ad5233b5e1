from qregistry.cli import main

main()

from _fastci.forkserver.server import main

main()

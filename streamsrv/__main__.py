from streamsrv.cli import main

main(prog_name="streamsrv")

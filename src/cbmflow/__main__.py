from cbmflow.cli import main

main(prog_name="cbmflow")

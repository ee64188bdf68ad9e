from trtbuild.cli import main

main(prog_name="trtbuild")

from peat_lightning.cli.main import main

main()

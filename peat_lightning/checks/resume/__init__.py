"""Does a run that dies and starts again take the same steps as one that did not?"""

"""`make_private`: an Opacus loop with the sampling that its accountant assumes."""

"""What the frontends share: operators with one meaning, as Relax calls and portable PrimFuncs."""

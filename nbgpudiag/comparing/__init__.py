"""Comparing two runs that have ended: `judgement.judge` takes a `pace.Pace` of each."""

kind: nature

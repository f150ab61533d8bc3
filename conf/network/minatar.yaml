kind: minatar

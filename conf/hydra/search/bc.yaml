agent.lr: tag(log,interval(1e-4,3e-3))
network.hidden: choice([64,64],[128,128],[256,256])

agent.lr: tag(log,interval(1e-4,3e-3))
agent.expectile: choice(0.7,0.8,0.9)
agent.beta: choice(0.2,0.5,1.0)
network.hidden: choice([64,64],[128,128],[256,256])

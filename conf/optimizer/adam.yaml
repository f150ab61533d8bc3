betas: null
eps: null

kind: impala
width: 1
spectral_norm: false

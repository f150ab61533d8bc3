_target_: rltrain.WandbLogger
project: rltrain
entity: null
# online or offline. null is $WANDB_MODE, or else online.
mode: null

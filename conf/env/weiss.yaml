# @package _global_
defaults:
  - override /agent: dqn
env:
  id: rltrain:Weiss
  kwargs:
    decks: [starter_deck_ws02_v1, starter_deck_ws02_v1]
    # Mulligan toggles, stage moves and paging back are free, and a greedy policy would repeat them for ever.
    blocked_actions: [[1, 50], [402, 421], [524, 524]]
normalizer:
  observations: true
  signed_log: true
trainer:
  eval_opponent: heuristic
  eval_episodes: 100
  eval_envs: 50

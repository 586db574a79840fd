extends: violet-tgif-action
benchmark: tgif-transition
epochs: 20

extends: sevit-tgif-action
benchmark: tgif-transition

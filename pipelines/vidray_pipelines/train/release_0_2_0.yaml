# The defaults and shipped recipes of vidray 0.2.0, from which its run keys are computed again.
# Never edit this file: a change stops the runs of that release from resuming.
defaults:
  common:
    name: null
    task: qa
    benchmark: null
    train_split: train
    val_split: val
    val_limit: null
    epochs: 5
    max_steps: null
    batch_size: 16
    micro_batch_size: null
    seed: 0
    model: {}
    optimizer: {}
    optimizer.learning_rate: 3.0e-05
    optimizer.warmup: 0.01
    optimizer.least_rate: 0.0
    optimizer.weight_decay: 0.01
    optimizer.betas: [0.9, 0.999]
    optimizer.clip_norm: 1.0
    engine: {}
    engine.zero_stage: 1
    engine.precision: auto
    ingest: null
    evaluate: null
  sevit:
    model.family: sevit
    model.generator: Salesforce/blip-vqa-base
    model.retriever: timm/vit_base_patch16_clip_224.openai
    model.fusion: null
    model.selector: mmr
    model.train_k: 5
    model.test_k: 10
    model.temperature: 1.0
    model.anneal: false
    model.generic_discount: 0.7
    model.train_retriever: true
    model.retriever_rate: 1.0
    model.train_vision: true
    model.train_encoder: true
    model.train_embeddings: true
    model.lora: null
    model.label_smoothing: 0.1
    model.max_input_tokens: 32
    model.max_output_tokens: 32
    model.beams: 6
    model.no_repeat_ngram: 3
    model.lora.rank: 16
    model.lora.alpha: 32.0
    model.lora.dropout: 0.0
  violet:
    model.family: violet
    model.weights: null
    model.backbone: {}
    model.backbone.width: 128
    model.backbone.depths: [2, 2, 18, 2]
    model.backbone.head_width: 32
    model.side: 224
    model.fusion_layers: null
    model.backbone_init: kinetics
    model.text_init: google-bert/bert-base-uncased
    model.frames: 5
    model.selector: uniform
    model.max_input_tokens: 25
    model.max_output_tokens: 50
    model.choice: matching
    model.shortlist: null
    model.shortlist_encoder: timm/vit_base_patch16_clip_224.openai
    model.average_clips: false
    model.dropout: null
    model.balanced_init: false
    model.drop_path: 0.2
    model.backbone_rate: 1.0
    model.pretraining: null
    model.pretraining.targets: [sif]
    model.pretraining.teachers: {}
    model.pretraining.masking: [random, blockwise]
    model.pretraining.video_ratio: 0.3
    model.pretraining.text_ratio: 0.15
    model.pretraining.distance: l1
    model.pretraining.head: null
    model.pretraining.use_text: true
    model.pretraining.negatives: 3
recipes:
  sevit-activitynet-qa: {extends: sevit-fid, benchmark: activitynet-qa, batch_size: 32}
  sevit-fid:
    extends: sevit-mar
    model: {fusion: fid, anneal: true}
  sevit-ivqa: {extends: sevit-fid, benchmark: ivqa}
  sevit-laptop:
    extends: sevit-mar
    epochs: 1
    max_steps: 100
    val_limit: 200
    model: {train_vision: false, train_encoder: false, train_embeddings: false, test_k: 5, retriever_rate: 0.1}
  sevit-mar:
    task: qa
    epochs: 5
    batch_size: 16
    model: {generator: Salesforce/blip-vqa-base, fusion: mar, selector: topk, train_k: 5, test_k: 10,
      generic_discount: 0, temperature: 1.0, label_smoothing: 0.1, max_input_tokens: 32, max_output_tokens: 10,
      beams: 6, no_repeat_ngram: 3}
    optimizer: {learning_rate: 3.0e-05, warmup: 0.01, weight_decay: 0.01}
  sevit-msrvtt-caption: {extends: sevit-msvd-caption, benchmark: msrvtt-caption, batch_size: 32}
  sevit-msrvtt-qa: {extends: sevit-fid, benchmark: msrvtt-qa, batch_size: 32}
  sevit-msvd-caption:
    extends: sevit-fid
    task: caption
    benchmark: msvd-caption
    model: {max_input_tokens: 10, max_output_tokens: 32}
  sevit-msvd-qa: {extends: sevit-fid, benchmark: msvd-qa}
  sevit-nextqa:
    extends: sevit-fid
    task: choice
    benchmark: nextqa
    model: {max_input_tokens: 64, max_output_tokens: 16}
  sevit-tgif-action:
    extends: sevit-tgif-frame
    task: choice
    benchmark: tgif-action
    model: {max_input_tokens: 64}
  sevit-tgif-frame:
    extends: sevit-fid
    benchmark: tgif-frame
    model: {selector: uniform, train_k: 3, test_k: 6}
  sevit-tgif-transition: {extends: sevit-tgif-action, benchmark: tgif-transition}
  violet-didemo-retrieval:
    extends: violet-msrvtt-retrieval
    benchmark: didemo
    batch_size: 128
    micro_batch_size: 16
    model: {max_input_tokens: 100}
  violet-finetune:
    extends: violet-pretrain
    task: qa
    batch_size: 192
    micro_batch_size: 24
    val_limit: null
    model: {weights: 'models:/violet-pretrain/latest', frames: 5, max_input_tokens: 24, pretraining: null}
    optimizer: {learning_rate: 2.0e-05}
  violet-lsmdc-fib:
    extends: violet-finetune
    benchmark: lsmdc-fib
    model: {max_input_tokens: 25}
  violet-lsmdc-mc:
    extends: violet-finetune
    task: choice
    benchmark: lsmdc-mc
    model: {choice: matching, max_input_tokens: 25}
  violet-lsmdc-retrieval: {extends: violet-msrvtt-retrieval, benchmark: lsmdc-retrieval, epochs: 5}
  violet-msrvtt-caption:
    extends: violet-finetune
    task: caption
    benchmark: msrvtt-caption
    epochs: 20
    model: {max_output_tokens: 50}
  violet-msrvtt-mc: {extends: violet-msrvtt-retrieval, benchmark: msrvtt-caption}
  violet-msrvtt-qa: {extends: violet-finetune, benchmark: msrvtt-qa, epochs: 8}
  violet-msrvtt-retrieval:
    extends: violet-finetune
    task: retrieval
    benchmark: msrvtt-1ka
    batch_size: 160
    micro_batch_size: 20
    val_limit: 1000
    model: {max_input_tokens: 25}
  violet-msvd-caption: {extends: violet-msrvtt-caption, benchmark: msvd-caption}
  violet-msvd-qa: {extends: violet-finetune, benchmark: msvd-qa}
  violet-pretrain:
    task: pretrain
    epochs: 10
    batch_size: 896
    micro_batch_size: 28
    val_limit: 5000
    model:
      family: violet
      backbone: base
      backbone_init: kinetics
      frames: 4
      max_input_tokens: 32
      pretraining:
        targets: [sif]
        masking: [random, blockwise]
        video_ratio: 0.3
        text_ratio: 0.15
    optimizer:
      learning_rate: 5.0e-05
      warmup: 0.1
      least_rate: 1.0e-08
      weight_decay: 0.001
      betas: [0.9, 0.98]
  violet-tgif-action:
    extends: violet-finetune
    task: choice
    benchmark: tgif-action
    epochs: 56
    model: {choice: digits, max_input_tokens: 99}
  violet-tgif-frame: {extends: violet-finetune, benchmark: tgif-frame}
  violet-tgif-transition: {extends: violet-tgif-action, benchmark: tgif-transition, epochs: 20}
  violet-tiny:
    extends: violet-pretrain
    epochs: 2
    max_steps: 300
    batch_size: 8
    micro_batch_size: 8
    val_limit: 128
    model:
      backbone: tiny
      backbone_init: microsoft/swin-tiny-patch4-window7-224
      backbone_rate: 0
      side: 96
      frames: 2
      text_init: sentence-transformers/all-MiniLM-L6-v2
      fusion_layers: 1
      dropout: 0
      balanced_init: true
      pretraining:
        targets: [pixel]
    optimizer: {learning_rate: 0.001}

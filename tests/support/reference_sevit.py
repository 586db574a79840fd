"""A reference SeViT with marginalisation as in the paper, built from unmodified library modules.

It caches nothing between questions: the vision tower runs for every retrieved frame.
"""

import io

import open_clip
import torch
from PIL import Image
from torch import nn


def decode_jpegs(jpegs):
    return [Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in jpegs]


def load_reference_clip(directory):
    """Return the open_clip model in `directory` in fp32, and its image transform."""
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{directory}")
    return model.eval(), transform


@torch.inference_mode()
def embed_reference_images(clip_model, transform, images, batch_size):
    """Return the unit vectors of `images` as a NumPy array [images, width]."""
    reference_tensor, batches = clip_model.logit_scale, []
    for start_index in range(0, len(images), batch_size):
        pixels = torch.stack(
            [transform(image) for image in images[start_index : start_index + batch_size]]
        )
        batches.append(clip_model.encode_image(pixels.to(reference_tensor)))
    return nn.functional.normalize(torch.cat(batches).float(), dim=-1).cpu().numpy()


class ReferenceSevit(nn.Module):
    """`config` has the fields of a `SevitConfig`.

    Every clip must have at least `config.train_k` frames in training, `config.test_k` in inference.

    A clip is a pair: a NumPy array of frame vectors, and a function from frame indices to images.
    """

    def __init__(self, clip_model, config, dtype, frames_per_pass=4, generic_questions=()):
        from transformers import BlipForQuestionAnswering, BlipProcessor

        super().__init__()
        self.config, self.frames_per_pass = config, frames_per_pass
        self.generic_questions = list(generic_questions)
        del clip_model.visual
        self.clip, self.clip_tokenizer = clip_model.to(dtype), open_clip.SimpleTokenizer()
        self.blip = BlipForQuestionAnswering.from_pretrained(config.generator, dtype=dtype)
        self.processor = BlipProcessor.from_pretrained(config.generator)
        self.start_token = self.blip.config.text_config.bos_token_id
        self.end_token = self.blip.config.text_config.sep_token_id
        for layer in self.blip.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(
                _apply_padding_mask, with_kwargs=True
            )

        self.blip.vision_model.requires_grad_(config.train_vision)
        self.blip.text_encoder.requires_grad_(config.train_encoder)
        self.clip.requires_grad_(config.train_retriever)
        for module in self.modules():
            if isinstance(module, nn.Embedding) and not config.train_embeddings:
                module.requires_grad_(False)

    def compute_loss(self, questions, clips, answers):
        config, k = self.config, self.config.train_k
        _, images, log_weights = self.retrieve_frames(questions, clips, k)
        decoder_context = self.encode_context(questions, images, config.max_input_tokens)
        # The start token replaces [CLS], so `max_output_tokens` does not count it.
        target_tokens = self._tokenize_texts(
            answers, config.max_output_tokens and config.max_output_tokens + 1
        )
        decoder_input_ids = target_tokens.input_ids[:, :-1].clone()
        decoder_input_ids[:, 0] = self.start_token
        logits = self.blip.text_decoder(
            decoder_input_ids.repeat_interleave(k, dim=0), use_cache=False, **decoder_context
        ).logits
        joint_log_probs = (
            logits.float().log_softmax(-1).unflatten(0, (-1, k)) + log_weights[..., None, None]
        )
        log_probs = joint_log_probs.logsumexp(dim=1)
        target_log_probs = log_probs.gather(2, target_tokens.input_ids[:, 1:, None])[..., 0]
        smoothed_log_probs = target_log_probs.lerp(log_probs.mean(dim=-1), config.label_smoothing)
        attention_mask = target_tokens.attention_mask[:, 1:]
        return -(
            (smoothed_log_probs * attention_mask).sum(dim=1) / attention_mask.sum(dim=1)
        ).mean()

    @torch.inference_mode()
    def generate_answers(self, questions, clips):
        """Return the answers to `questions`, and the indices of the frames retrieved for each."""
        frame_indices, images, log_weights = self.retrieve_frames(
            questions, clips, self.config.test_k
        )
        tokens = self.run_beam_search(self.encode_context(questions, images), log_weights)
        return self.processor.batch_decode(tokens, skip_special_tokens=True), frame_indices

    def retrieve_frames(self, questions, clips, k):
        token_ids = self.clip_tokenizer([*questions, *self.generic_questions]).to(self.blip.device)
        text_vectors = self.clip.encode_text(token_ids, normalize=True).float()
        query_vectors, generic_vectors = text_vectors.tensor_split([len(questions)])
        if len(generic_vectors):
            query_vectors = query_vectors - self.config.generic_discount * generic_vectors.mean(
                dim=0
            )
        frame_indices, images, scores = [], [], []
        for query_vector, (vectors, read_images) in zip(query_vectors, clips, strict=True):
            top_frames = (torch.tensor(vectors).to(query_vector) @ query_vector).topk(k)
            frame_indices.append(top_frames.indices.tolist())
            images += read_images(frame_indices[-1])
            scores.append(top_frames.values)
        return frame_indices, images, (torch.stack(scores) / self.config.temperature).log_softmax(1)

    def encode_context(self, questions, images, max_tokens=None):
        """Return the decoder's keyword arguments for `questions`, one row per frame in `images`."""
        blip_model, k = self.blip, len(images) // len(questions)
        pixels = self.processor.image_processor(images, return_tensors="pt").pixel_values
        pixel_batches = pixels.to(blip_model.device, blip_model.dtype).split(self.frames_per_pass)
        image_states = torch.cat(
            [blip_model.vision_model(batch).last_hidden_state for batch in pixel_batches]
        )
        question_tokens = self._tokenize_texts(
            [question for question in questions for _ in range(k)], max_tokens
        )
        encoder_states = blip_model.text_encoder(
            question_tokens.input_ids,
            question_tokens.attention_mask,
            encoder_hidden_states=image_states,
        ).last_hidden_state
        return {
            "encoder_hidden_states": encoder_states,
            "encoder_attention_mask": question_tokens.attention_mask,
        }

    def run_beam_search(self, context, log_weights):
        """Run beam search over the frame mixture with `log_weights`, using the key-value cache."""
        (sample_count, k), device, beam_count = (
            log_weights.shape,
            log_weights.device,
            self.config.beams,
        )
        sample_indices, frame_indices = (
            torch.arange(sample_count, device=device),
            torch.arange(k, device=device),
        )
        tokens = torch.full((sample_count, 1, 1), self.start_token, device=device)
        beam_scores, cache = torch.zeros(sample_count, 1, device=device), None
        best_hypotheses = [(-torch.inf, [])] * sample_count

        def update_best_hypotheses(final_scores, final_tokens):
            hypotheses = zip(final_scores.tolist(), final_tokens[:, 1:].tolist(), strict=True)
            best_hypotheses[:] = map(max, best_hypotheses, hypotheses)

        for _ in range(self.config.max_output_tokens or 32):
            last_tokens = tokens[..., -1].flatten().repeat_interleave(k)[:, None]
            output = self.blip.text_decoder(last_tokens, cache=cache, use_cache=True, **context)
            frame_log_probs = (
                output.logits[:, 0].float().log_softmax(-1).view(*beam_scores.shape, k, -1)
            )
            total_scores = beam_scores[..., None] + (
                frame_log_probs + log_weights[:, None, :, None]
            ).logsumexp(dim=2)
            end_scores, end_beams = total_scores[..., self.end_token].max(dim=1)
            is_in_beam = end_scores >= total_scores.flatten(1).topk(beam_count).values[:, -1]
            update_best_hypotheses(
                end_scores.where(is_in_beam, -torch.inf), tokens[sample_indices, end_beams]
            )
            total_scores[..., self.end_token] = -torch.inf
            beam_scores, flat_indices = total_scores.flatten(1).topk(beam_count)
            parent_beams, next_tokens = (
                flat_indices // total_scores.shape[2],
                flat_indices % total_scores.shape[2],
            )
            tokens = torch.cat(
                [tokens[sample_indices[:, None], parent_beams], next_tokens[..., None]], dim=2
            )
            if all(
                finished_score >= active_score
                for (finished_score, _), active_score in zip(
                    best_hypotheses, beam_scores[:, 0].tolist(), strict=True
                )
            ):
                break
            row_indices = (
                (sample_indices[:, None] * total_scores.shape[1] + parent_beams)[..., None] * k
                + frame_indices
            ).flatten()
            context, cache = (
                {name: value[row_indices] for name, value in context.items()},
                output.cache,
            )
            cache.reorder_cache(row_indices)
        update_best_hypotheses(beam_scores[:, 0], tokens[:, 0])
        return [sequence for _, sequence in best_hypotheses]

    def _tokenize_texts(self, texts, max_tokens):
        options = {"padding": True, "truncation": bool(max_tokens), "max_length": max_tokens}
        return self.processor.tokenizer(texts, return_tensors="pt", **options).to(self.blip.device)


def _apply_padding_mask(module, args, kwargs):
    """Add `encoder_attention_mask`, which transformers omits, to `kwargs` to mask padding."""
    return args, kwargs | {"encoder_attention_mask": kwargs["attention_mask"]}

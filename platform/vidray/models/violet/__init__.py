"""VIOLETv2: a video-language transformer, pre-trained with masked visual modeling."""

"""TRANSITION"""


def score_frozen(reference, teacher, batch, config):
    if reference:
        batch.ref_logprobs = reference.logprobs(batch, config.train.segment_len)
    if teacher:
        batch.teacher_logprobs = teacher.teacher_logprobs(batch, config.train.segment_len)


def loss_and_backward(policy, batch, grpo_loss, config):
    return policy.forward_backward(batch, grpo_loss, grpo_loss.__globals__["penalties"], config.loss, config.train)

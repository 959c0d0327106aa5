"""A `transformers` Trainer with four loader workers and pinned memory, which times its own pauses.

python3 torch_trainer.py FOLDER

The model is a Llama of 60 million parameters with random weights, so nothing is downloaded.
"""

import math

import torch
from gaps import FOLDER, Gaps
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

WORDS = 32000


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        words = torch.randint(WORDS, (256,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": words, "labels": words}


class Timer(TrainerCallback):
    gaps = None

    def on_step_end(self, args, state, control, **_):
        torch.cuda.synchronize()
        self.gaps = self.gaps or Gaps()
        control.should_training_stop = not self.gaps.step()


shape = LlamaConfig(
    vocab_size=WORDS, hidden_size=512, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=8
)
arguments = TrainingArguments(
    output_dir=str(FOLDER),
    max_steps=10**7,
    bf16=True,
    dataloader_num_workers=4,
    dataloader_pin_memory=True,
    save_strategy="no",
    logging_strategy="no",
    logging_nan_inf_filter=False,
    disable_tqdm=True,
)
trainer = Trainer(LlamaForCausalLM(shape), arguments, train_dataset=Texts(), callbacks=[Timer()])
assert trainer.train().training_loss < 1.1 * math.log(WORDS), "it does worse than a guess"
(FOLDER / "intact").touch()

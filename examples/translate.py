"""An encoder-decoder learns a little English to French, where colours follow their noun, and plots where it looks."""

import itertools
import random
from pathlib import Path

import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from rich.progress import track
from torch.nn.utils.rnn import pad_sequence

import fusedformer as ff

NOUNS = {"cat": "chat", "dog": "chien", "horse": "cheval", "rabbit": "lapin", "wolf": "loup", "fish": "poisson"}
COLOURS = {"": "", "black": "noir", "white": "blanc", "red": "rouge", "grey": "gris"}
ARTICLES = {"the": "le", "a": "un", "my": "mon"}
VERBS = {"sees": "voit", "follows": "suit", "likes": "aime", "seeks": "cherche"}
WORDS = ["<pad>", "<start>", "<end>"]
WORDS += [word for table in (NOUNS, COLOURS, ARTICLES, VERBS) for pair in table.items() for word in pair if word]
PAD, START, END = range(3)
SHOWN = ("the black cat follows a white rabbit", "le chat noir suit un lapin blanc")


def sentence_pairs() -> list[tuple[str, str]]:
    phrases = [
        (f"{article} {colour} {noun}", f"{ARTICLES[article]} {NOUNS[noun]} {COLOURS[colour]}")
        for article, colour, noun in itertools.product(ARTICLES, COLOURS, NOUNS)
    ]
    return [
        (f"{subject} {verb} {thing}", f"{sujet} {VERBS[verb]} {objet}")
        for (subject, sujet), verb, (thing, objet) in itertools.product(phrases, VERBS, phrases)
    ]


def encode(sentences: list[str], device: str) -> torch.Tensor:
    rows = [torch.tensor([WORDS.index(word) for word in sentence.split()]) for sentence in sentences]
    return pad_sequence(rows, batch_first=True, padding_value=PAD).to(device)


def plot(model: ff.models.Seq2SeqLM, device: str, path: Path) -> None:
    english, french = SHOWN
    with torch.no_grad():
        weights = model.cross_attention(encode([english], device), encode([f"<start> {french}"], device))
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(weights[-1, 0, :, :-1].mean(0).tolist(), cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(english.split())), english.split())
    axes.set_yticks(range(len(french.split())), french.split())
    axes.set(title="Cross-attention, mean of heads", xlabel="English word read", ylabel="French word written")
    figure.colorbar(image, label="weight")
    figure.savefig(path, dpi=120)


def main(out: Path = Path("cross_attention.png"), steps: int = 600) -> float:
    torch.manual_seed(0)
    device, shuffler = "cuda" if torch.cuda.is_available() else "cpu", random.Random(0)
    pairs = [pair for pair in sentence_pairs() if pair != SHOWN]
    shuffler.shuffle(pairs)
    unseen, training = [SHOWN, *pairs[:99]], pairs[99:]

    config = ff.models.Config(len(WORDS), d_model=64, num_heads=4, num_layers=1, d_ff=128, stop_tokens=(END,))
    model = ff.models.Seq2SeqLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for _ in track(range(steps), "Training"):
        batch = shuffler.sample(training, 16)
        source = encode([english for english, _ in batch], device)
        target = encode([f"<start> {french} <end>" for _, french in batch], device)
        logits = model(source, target[:, :-1], source == PAD, target[:, 1:] == PAD)
        loss = F.cross_entropy(logits.flatten(0, 1), target[:, 1:].flatten(), ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    source = encode([english for english, _ in unseen], device)
    results = model.generate(source, max_new_tokens=10, start=START, padding=source == PAD)
    translations = [[WORDS[token] for token in row if token > END] for row in results.tolist()]
    for (english, _), words in zip(unseen[:4], translations, strict=False):
        print(*english.split(), "->", *words)
    right = sum(words == french.split() for (_, french), words in zip(unseen, translations, strict=True))
    plot(model, device, out)
    print(f"{right} of {len(unseen)} unseen sentences are right. The plot is in {out}")
    return right / len(unseen)


if __name__ == "__main__":
    typer.run(main)

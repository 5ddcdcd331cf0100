"""Trains a small attention layer whose one changed line is the import."""

import torch
from flashweld import scaled_dot_product_attention

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
projection = torch.nn.Linear(128, 3 * 128, device=device)
optimizer = torch.optim.Adam(projection.parameters(), lr=0.01)
x = torch.randn(4, 64, 128, device=device)

losses = []
for _ in range(30):
    with torch.autocast(device, torch.bfloat16):
        q, k, v = projection(x).view(4, 64, 3, 2, 64).permute(2, 0, 3, 1, 4)
        y = scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)
    loss = (y.transpose(1, 2).flatten(2) - x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
assert losses[-1] < 0.75 * losses[0]

"""A convolutional GAN of digits. Its losses are the two players'."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader


def build(width=32, examples=1797, batch_size=64, latent=8):
    images = torch.tensor(load_digits().images[:examples, None] / 8 - 1, dtype=torch.float32)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(latent, width, 4, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)),
        *(nn.ConvTranspose2d(width, 1, 4, 2, 1, bias=False), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(1, width, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, inplace=True)),
        *(nn.Conv2d(width, 1, 4, bias=False), nn.Sigmoid()),
    )
    criterion = nn.BCELoss()
    for_generator = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    for_critic = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))

    def step(state, real):
        critic.zero_grad()
        label = torch.full((len(real),), 1.0)
        on_real = criterion(critic(real).view(-1), label)
        on_real.backward()
        fake = generator(torch.randn(len(real), latent, 1, 1))
        label.fill_(0.0)
        on_fake = criterion(critic(fake.detach()).view(-1), label)
        on_fake.backward()
        for_critic.step()

        generator.zero_grad()
        label.fill_(1.0)
        fooling = criterion(critic(fake).view(-1), label)
        fooling.backward()
        for_generator.step()
        return state, torch.stack([on_real + on_fake, fooling])

    return step, (generator, critic), DataLoader(images, batch_size, shuffle=True)

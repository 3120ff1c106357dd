# Train with the contrastive loss and the reconstruction loss.
{}

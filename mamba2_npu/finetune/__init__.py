"""Training and fine-tuning from a recipe. `job.finetune(recipe.load_recipe(...))` is what the command runs."""

"""A chat model designs a reward, after Eureka (Ma et al., 2024). See docs/methods.md."""

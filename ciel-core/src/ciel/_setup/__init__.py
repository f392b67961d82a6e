"""What each tenant is offered: registry, configuration and plugins."""

"""All research code: replays of traces under the daemon's own policies and published ones. Nothing here needs root."""

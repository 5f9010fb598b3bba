"""What a site would gain from slices, by replaying its own history."""

"""The passes that only blend needs: building the head of a movable copy, and measuring what is moved."""

"""What the jobs share: ranks, peers, measuring, results, and the pages made from them."""
